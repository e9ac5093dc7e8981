# cython: language_level=3, boundscheck=False, wraparound=False
# viterbi.py, with types and nothing else changed.
import numpy


def best_path_score(double[:, ::1] emissions, double[:, ::1] transitions):
    cdef Py_ssize_t steps = emissions.shape[0], tags = emissions.shape[1], step, tag, previous
    cdef double top, candidate
    cdef double[:, ::1] best = numpy.zeros((steps + 1, tags))
    for step in range(steps):
        for tag in range(tags):
            top = -1e300
            for previous in range(tags):
                candidate = best[step, previous] + transitions[previous, tag]
                if candidate > top:
                    top = candidate
            best[step + 1, tag] = top + emissions[step, tag]
    return numpy.max(best[steps])
