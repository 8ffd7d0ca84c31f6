name: last_blocks
