"""Draws the data for images.yaml into shapes/. Each shape has its bin, which only the picture gives away."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

BINS = {"circle": "C", "square": "A", "triangle": "D", "cross": "B"}
QUESTION = "Which bin is this for: A, B, C or D?"


def picture(shape, rng):
    size = rng.randint(200, 400), rng.randint(200, 400)
    image = Image.new("RGB", size, tuple(rng.randint(200, 255) for _ in range(3)))
    draw, colour, radius = ImageDraw.Draw(image), tuple(rng.randint(0, 160) for _ in range(3)), rng.randint(50, 90)
    x, y = (rng.randint(radius, edge - radius) for edge in size)
    if shape == "circle":
        draw.circle((x, y), radius, colour)
    elif shape == "cross":
        draw.line((x - radius, y, x + radius, y), colour, radius // 2)
        draw.line((x, y - radius, x, y + radius), colour, radius // 2)
    else:
        draw.regular_polygon((x, y, radius), 4 if shape == "square" else 3, fill=colour)
    return image


def main():
    rng, folder = random.Random(0), Path("shapes")
    folder.mkdir(exist_ok=True)
    for split, count in (("train", 240), ("test", 40)):
        with open(folder / f"{split}.jsonl", "w") as file:
            for number in range(count):
                shape, name = list(BINS)[number % 4], f"{split}-{number}.png"
                picture(shape, rng).save(folder / name)
                print(json.dumps({"image": name, "question": QUESTION, "answer": BINS[shape]}), file=file)


if __name__ == "__main__":
    main()
