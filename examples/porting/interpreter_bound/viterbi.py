import numpy


def best_path_score(emissions, transitions):
    steps, tags = emissions.shape
    best = numpy.zeros((steps + 1, tags))
    for step in range(steps):
        for tag in range(tags):
            top = -1e300
            for previous in range(tags):
                candidate = best[step, previous] + transitions[previous, tag]
                if candidate > top:
                    top = candidate
            best[step + 1, tag] = top + emissions[step, tag]
    return best[steps].max()
