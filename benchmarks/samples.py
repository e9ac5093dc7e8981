"""Real photographs and real prose, from installed packages."""

import numpy as np

_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "stereo_motorcycle", "camera", "coins", "brick")
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def crops(random: np.random.Generator, count: int, side: int) -> np.ndarray:
    """Random squares of scikit-image's photographs in turn, as an ImageNet classifier takes them."""
    import skimage.data
    from PIL import Image

    loaded = [getattr(skimage.data, name)() for name in _PHOTOGRAPHS[:count]]
    photographs = [
        Image.fromarray(one[0] if isinstance(one, tuple) else one).convert("RGB") for one in loaded
    ]
    squares = []
    for index in range(count):
        photograph = photographs[index % len(photographs)]
        size = int(min(photograph.size) * random.uniform(0.5, 1))
        left, top = (int(random.integers(whole - size + 1)) for whole in photograph.size)
        squares.append(photograph.resize((side, side), box=(left, top, left + size, top + size)))
    pixels = (np.stack(squares) / 255 - _IMAGENET_MEAN) / _IMAGENET_DEVIATION
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)


def paragraphs() -> list[str]:
    """The running text of Python's language reference, without its grammar, tables and examples."""
    from pydoc_data.topics import topics

    blocks = [block for name in sorted(topics) for block in topics[name].split("\n\n")]
    prose = [block for block in blocks if block[:1].isalpha() and block.endswith(".") and len(block) > 150]
    return list(dict.fromkeys(" ".join(block.split()) for block in prose))
