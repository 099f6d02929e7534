import numpy as np

from pykls.backend.rounding import as_type


def test_halves_have_the_bits_that_numpy_gives():
    halves = np.arange(1, 2**16, dtype=np.uint16).view(np.float16)
    halves = halves[~np.isnan(halves)]
    floats = halves.astype(np.float32)
    assert as_type(halves, np.float32).tobytes() == floats.tobytes()

    ordered = np.sort(floats[np.isfinite(floats)])
    ties = np.append((ordered[1:] + ordered[:-1]) / 2, np.float32([65520, -65520, 1e38]))
    values = np.stack([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)]).T
    with np.errstate(over="ignore"):
        assert as_type(values, np.float16).tobytes() == values.astype(np.float16).tobytes()
