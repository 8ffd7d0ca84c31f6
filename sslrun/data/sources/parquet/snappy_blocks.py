"""Finds the blocks of a Snappy stream, so that one image can be read without the rest of its page.

Snappy's compressors work on 64 KiB at a time, and refer to nothing before a block. The format does not promise
that, so the caller must see whether each block really unpacks alone.
"""

BLOCK = 2**16

_LITERAL = 0
_SHORT_COPY = 1
_LONGEST_LITERAL_IN_TAG = 60
_BYTES_OF_COPY = {1: 2, 2: 3, 3: 5}


def block_starts(stream: bytes) -> list[int] | None:
    """Return where each block starts and the last ends, or None if an element crosses a block's or the stream's end."""
    position = 0
    end = len(stream)
    while position < end and stream[position] >= 128:  # The stream starts with its unpacked length.
        position += 1
    position += 1
    starts = [position]
    missing = BLOCK
    while position < end:
        tag = stream[position]
        kind = tag & 3
        length = (tag >> 2) + 1
        if kind == _LITERAL:
            position += 1
            if length > _LONGEST_LITERAL_IN_TAG:
                after = position + length - _LONGEST_LITERAL_IN_TAG
                length = int.from_bytes(stream[position:after], "little") + 1
                position = after
            position += length
        else:
            position += _BYTES_OF_COPY[kind]
            if kind == _SHORT_COPY:
                length = (tag >> 2 & 7) + 4
        missing -= length
        if missing < 0:
            return None
        if not missing:
            starts.append(position)
            missing = BLOCK
    if position != end:
        return None
    if missing < BLOCK:
        starts.append(end)
    return starts


def as_stream(blocks: bytes, unpacked: int) -> bytes:
    """Return whole blocks as a stream of their own, which starts with its length in groups of seven bits."""
    preamble = bytearray()
    while unpacked >= 128:
        preamble.append(unpacked % 128 + 128)
        unpacked //= 128
    preamble.append(unpacked)
    return bytes(preamble) + blocks
