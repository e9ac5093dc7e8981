// For GPUs: a work-item makes one pixel of the model's input. Neighbours read neighbouring bytes and weights,
// so the cache serves the overlap of their taps and no local memory is needed.

kernel void resample_pixels(RESAMPLE_PARAMETERS) {
    int x = get_global_id(0) % size.x, y = get_global_id(0) / size.x;
    if (y >= size.y) return;
    float4 sum = padding;
    if (is_content(content, x, y)) {
        Row frame = {first_plane + offsets.x, u_plane + offsets.y, v_plane + offsets.z};
        int left = column_starts[x], top = row_starts[y];
        sum = 0.0f;
        if (passes == COLUMNS_FIRST_IN_BYTES) {
            for (int across = 0; across < taps.x; across++) {
                float4 line = 0.0f;
                for (int down = 0; down < taps.y; down++)
                    line += row_weights[down * pitch.y + y] *
                            load_pixel(row_of(frame, strides, stored_rows[top + down]), left + across, colour);
                sum += column_weights[across * pitch.x + x] * floor(clamp(line, 0.0f, 255.0f) + 0.5f);
            }
        } else {
            for (int down = 0; down < taps.y; down++) {
                Row row = row_of(frame, strides, stored_rows[top + down]);
                float4 line = 0.0f;
                for (int across = 0; across < taps.x; across++)
                    line += column_weights[across * pitch.x + x] * load_pixel(row, left + across, colour);
                if (passes == ROWS_FIRST_IN_BYTES) line = floor(clamp(line, 0.0f, 255.0f) + 0.5f);
                sum += row_weights[down * pitch.y + y] * line;
            }
        }
    }
    store_pixel(target, size, x, y, in_model_order(clamp(sum, 0.0f, 255.0f)) * gain + bias);
}
