"""Gains with random numbers in them, and ways to put them in files."""

import numpy as np

from pykls.gguf.arithmetic import Arithmetic
from pykls.gguf.gains import KalmanGain, MatrixGain, output_width, vocabulary_size
from pykls.gguf.shards import open_model
from pykls.gguf.tables import Table, write_tables


def kalman_gain(model):
    gain = np.array([0.25, 0.5], dtype=np.float32)
    bands = (np.arange(vocabulary_size(model)) % 2).astype(np.uint32)
    return KalmanGain(gain, gain * 2, gain * 3, bands, active=8, warmup=1, centre=True)


def matrix_gain(model, anchors=11, rank=5, active=8, seed=0):
    random = np.random.default_rng(seed)
    n_vocab, width = vocabulary_size(model), output_width(model)
    return MatrixGain(
        anchors=random.integers(0, n_vocab, anchors, dtype=np.int32),
        anchor_means=random.normal(0, 1, anchors).astype(np.float32),
        projection=random.integers(-128, 128, rank * anchors, dtype=np.int8),
        projection_scales=random.uniform(0, 0.01 / anchors**0.5, rank).astype(np.float32),
        expansion=random.integers(-128, 128, width * rank, dtype=np.int8),
        expansion_scales=random.uniform(0, 0.01 / rank**0.5, width).astype(np.float32),
        bias=random.integers(-1000, 1000, n_vocab, dtype=np.int16),
        bias_scale=0.002,
        sharpening=0.1,
        tail_offset=-0.2,
        limit=3.0,
        active=active,
    )


def table_of(gain, fitted_on="float", **helped):
    """For each kind of arithmetic that it was judged under, whether it helped."""
    verdicts = {
        Arithmetic(kind): {"helped": each, "summary": "a test"} for kind, each in helped.items()
    }
    return Table(gain, Arithmetic(fitted_on), verdicts, {})


def with_table(path, output, make_gain=matrix_gain, helped=True):
    model = open_model(path)
    return write_tables(model, [table_of(make_gain(model), int8=helped, float=helped)], output)
