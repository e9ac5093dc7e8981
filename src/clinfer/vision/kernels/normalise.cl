// After filter steps: pads and normalises their planes of grey levels into the model's input, a pixel a work-item.

kernel void normalise(global const float *planes, global TARGET *target, int2 size, int4 content, float4 gain,
                      float4 bias, float padding) {
    int x = get_global_id(0) % size.x, y = get_global_id(0) / size.x;
    if (y >= size.y) return;
    float4 pixel = padding;
    if (is_content(content, x, y)) {
        int width = content.z - content.x, step = CHANNELS == 3 ? width * (content.w - content.y) : 0;
        global const float *start = planes + (y - content.y) * width + x - content.x;
        pixel = (float4)(start[0], start[step], start[2 * step], 0.0f);
    }
    store_pixel(target, size, x, y, pixel * gain + bias);
}
