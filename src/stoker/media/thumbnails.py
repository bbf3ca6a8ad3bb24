"""Small pictures, as the report holds them."""

import base64
import io
from typing import Any

from PIL import Image

MOST_SIZE = (1100, 320)
WIDE_RATIO = 3


def thumbnail(image: Image.Image, caption: str) -> dict[str, Any]:
    image, content = image.convert("RGB"), io.BytesIO()
    image.thumbnail(MOST_SIZE)
    image.save(content, "JPEG", quality=85)
    is_wide = image.width > WIDE_RATIO * image.height
    return {"caption": caption, "jpeg": base64.b64encode(content.getvalue()).decode(), "is_wide": is_wide}
