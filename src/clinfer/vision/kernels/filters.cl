// Filter steps over planes of floats, a work-item for each (column, row, plane).

// Edges are mirrored without repeating the last pixel, as in OpenCV.
inline int mirrored(int at, int size) {
    if (at >= 0 && at < size) return at;
    int period = max(2 * size - 2, 1), folded = abs(at) % period;
    return folded < size ? folded : period - folded;
}

kernel void correlate(global const float *source, global float *target, int height, int width,
                      global const float *weights, int2 window) {
    int x = get_global_id(0), y = get_global_id(1), plane = get_global_id(2) * height * width;
    float sum = 0.0f;
    for (int down = 0; down < window.y; down++) {
        global const float *row = source + plane + mirrored(y + down - window.y / 2, height) * width;
        for (int across = 0; across < window.x; across++)
            sum += weights[down * window.x + across] * row[mirrored(x + across - window.x / 2, width)];
    }
    target[plane + y * width + x] = sum;
}

kernel void gradient_magnitude(global const float *source, global float *target, int height, int width) {
    int x = get_global_id(0), y = get_global_id(1), plane = get_global_id(2) * height * width;
    int left = mirrored(x - 1, width), right = mirrored(x + 1, width);
    global const float *above = source + plane + mirrored(y - 1, height) * width, *level = source + plane + y * width;
    global const float *below = source + plane + mirrored(y + 1, height) * width;
    float across = above[right] - above[left] + 2.0f * (level[right] - level[left]) + below[right] - below[left];
    float down = below[left] - above[left] + 2.0f * (below[x] - above[x]) + below[right] - above[right];
    target[plane + y * width + x] = sqrt(across * across + down * down);
}
