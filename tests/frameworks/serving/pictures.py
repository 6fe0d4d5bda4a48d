"""Simple pictures, as parts of a chat message."""

import base64
import io

from PIL import Image, ImageDraw

PICTURES = {
    "red disc": ("red", "ellipse"),
    "blue square": ("blue", "rectangle"),
    "green disc": ("green", "ellipse"),
    "black square": ("black", "rectangle"),
}


def as_part(picture):
    colour, shape = PICTURES[picture]
    image, png = Image.new("RGB", (128, 128), "white"), io.BytesIO()
    getattr(ImageDraw.Draw(image), shape)((24, 24, 104, 104), fill=colour)
    image.save(png, "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}
