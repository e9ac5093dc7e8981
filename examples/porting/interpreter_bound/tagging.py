"""What both versions share: a network that scores every tag at every step."""

import time

import numpy

SEQUENCES, STEPS, WIDTH, TAGS = 60, 200, 768, 24


def tag_all(best_path_score):
    began = time.perf_counter()  # the profile counts the set-up too
    random = numpy.random.default_rng(0)
    hidden = random.standard_normal((WIDTH, WIDTH)) / WIDTH**0.5
    output = random.standard_normal((WIDTH, TAGS)) / WIDTH**0.5
    transitions = random.standard_normal((TAGS, TAGS))
    sequence = random.standard_normal((STEPS, WIDTH))
    total = 0.0
    for _ in range(SEQUENCES):
        sequence = numpy.tanh(sequence @ hidden)
        total += best_path_score(sequence @ output, transitions)
    print(time.perf_counter() - began, total)
