"""Says in a few lines what the network gets of deep or multi-band images."""

from sslrun.data.config import DataConfig
from sslrun.data.images.pixel_format import PixelFormat, in_words

_MOST_ROWS = 16


def describe_bands(data: DataConfig) -> list[str]:
    """Return a title and a table for settled keys, and nothing for 8-bit RGB."""
    pixel_format = PixelFormat.of(data)
    if pixel_format is None:
        return []
    title = f"The network gets {pixel_format.channel_count} of {in_words(pixel_format.band_count)} at full depth"
    if pixel_format.scaling == "image":
        title += ", and each image is scaled by itself"
    if pixel_format.nodata is not None:
        title += f"; {pixel_format.nodata:g} marks missing data"
    columns = {"low": data.low, "high": data.high, "mean": data.mean, "std": data.std}
    table = {"band": list(pixel_format.channels)} | {name: values for name, values in columns.items() if values}
    lines = [f"{title}:", "".join(f"{name:>12}" for name in table)]
    rows = list(zip(*table.values(), strict=True))
    lines += ["".join(f"{value:>12.6g}" for value in row) for row in rows[:_MOST_ROWS]]
    if len(rows) > _MOST_ROWS:
        lines.append(f"  and {len(rows) - _MOST_ROWS} more, which a run lists in its config.yaml")
    if pixel_format.rgb_channels is None:
        lines.append("data.rgb_bands can name red, green and blue, for pictures and for RGB weights.")
    return lines
