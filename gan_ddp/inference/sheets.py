"""Pictures made of many images."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from gan_ddp.errors import UserError

MOST_PIXELS = 500_000_000  # Held in memory at once, at up to four bytes each.
_SMALLEST_TEXT, _MARGIN = 12, 6
_FONT = Path(__file__).parent / "assets" / "DejaVuSans.ttf"
_NO_CHARACTER = "\uffff"


def require_room(count: int, size: Sequence[int], mend: str) -> None:
    """Refuse to hold `count` images of a height and width."""
    height, width = size
    if count * height * width > MOST_PIXELS:
        raise UserError(f"{count:,} images of {height}x{width} are more than {MOST_PIXELS:,} pixels. {mend}")


class Sheet:
    """Cells of one height and width, each in a black frame of one pixel, as in a run's sample grids."""

    def __init__(self, rows: int, columns: int, size: Sequence[int], channels: int) -> None:
        self._height, self._width = size
        mode = "RGB" if channels > 2 else "L"
        self.picture = Image.new(mode, (columns * (self._width + 2), rows * (self._height + 2)))

    def paste(self, picture: Image.Image, row: int, column: int) -> None:
        fitted = ImageOps.contain(picture, (self._width, self._height), Image.Resampling.NEAREST)
        self.picture.paste(fitted, (column * (self._width + 2) + 1, row * (self._height + 2) + 1))

    def with_captions(self, captions: list[list[str]]) -> Image.Image:
        """The picture, with a title and notes to the left of each row. In low rows, the notes share a line."""
        font = ImageFont.truetype(_FONT, size := max(_SMALLEST_TEXT, self._height // 16))
        gap = "\n" if max(map(len, captions)) * (size + 2) <= self._height else ",  "
        titles = _distinct([title for title, *_ in captions], font)
        texts = [f"{title}\n{gap.join(notes)}" for title, (_, *notes) in zip(titles, captions, strict=True)]
        measure = ImageDraw.Draw(self.picture).textbbox
        left = max(int(measure((0, 0), text, font)[2]) for text in texts) + 2 * _MARGIN
        whole = ImageOps.expand(self.picture, (left, 0, 0, 0))
        for row, text in enumerate(texts):
            middle = (_MARGIN, (row + 0.5) * (self._height + 2))
            ImageDraw.Draw(whole).text(middle, text, "white", font, anchor="lm", spacing=1)
        return whole


def _distinct(titles: list[str], font: ImageFont.FreeTypeFont) -> list[str]:
    """What the font cannot draw is written as an escape. So are titles that look alike, as Latin and Cyrillic can."""

    def looks(text: str) -> bytes:
        return bytes(font.getmask(text))

    def is_drawn(letter: str) -> bool:
        return letter != "\\" and letter.isprintable() and looks(letter) != looks(_NO_CHARACTER)

    drawn = {title: "".join(each if is_drawn(each) else ascii(each)[1:-1] for each in title) for title in titles}
    alike = Counter(map(looks, drawn.values()))
    return [drawn[title] if alike[looks(drawn[title])] == 1 else ascii(title) for title in titles]
