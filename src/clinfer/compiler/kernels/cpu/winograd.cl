// A work-item transforms up to {{ strip_tiles * tile_rows }} patches of 6x6 pixels. For each of its panels it then does one small product for
// each of the 36 points, and turns the sums into 4x4 results. Nothing in between leaves the core's cache.
{% from "cpu/tiles.cl" import each %}
{% set V = "float" ~ width %}
{% set channels = holes.channels %}
{% set panel_size = channels * width * vectors %}
{% set most = strip_tiles * tile_rows %}
{% macro locate_patch() %}
const int patch = min(first_patch + number, {{ size(patches - 1) }});
const {{ index }} image = patch / {{ size(down * across) }};
const int top = patch / {{ size(across) }} % {{ size(down) }} * 4, left = patch % {{ size(across) }} * 4;
{% endmacro %}
const int part = get_group_id(0) % {{ parts }}, strip = get_group_id(0) / {{ parts }};
const int least = {{ size(tiles // strips) }}, longer = {{ size(tiles % strips) }};
const int tiles = least + (strip < longer), first_patch = (strip * least + min(strip, longer)) * {{ tile_rows }};
const int pace = ({{ turn_bytes }} + tiles - 1) / tiles;
// The spare vectors keep the points out of each other's cache sets.
float{{ channel_width }} points[{{ most }}][36][{{ channels // channel_width + 1 }}];
{{ V }} sums[{{ most }}][36 + 1][{{ vectors }}];
__global const float* pixels[{{ most }}][6][6];
bool is_uneven[{{ most }}];

#pragma nounroll
for (int number = 0; number < tiles * {{ tile_rows }}; ++number) {
    {{ locate_patch() }}
    #pragma nounroll
    for (int y = top; y < top + 6; ++y) {
        #pragma nounroll
        for (int x = left; x < left + 6; ++x) {
            __global const float* pixel;
            {{ point_at_pixel }}
            pixels[number][y - top][x - left] = pixel;
        }
    }
    is_uneven[number] = transform_patch(pixels[number], {{ channels // channel_width }}, points[number][0], {{ size(height) }} - top, {{ size(breadth) }} - left);
}

for (int panel = part * {{ panels // parts }}; panel < (part + 1) * {{ panels // parts }}; ++panel) {
    for (int point = 0; point < 36; ++point) {
        // The tiles fetch the next point's weights between them.
        __global const char* ahead = (__global const char*)({{ holes.packed }} + (point < 35 ? (point + 1) * {{ panels }} + panel : panel + 1) * {{ panel_size }});
        for (int first = 0; first < tiles * {{ tile_rows }}; first += {{ tile_rows }}, ahead += {{ channels // unroll }} * pace) {
            const float* lefts[{{ tile_rows }}];
            {{ V }} tile[{{ tile_rows * vectors }}];
            {{ each("i", tile_rows) }} lefts[i] = (const float*)points[first][point] + i * {{ 36 * (channels + channel_width) }};
            {{ each("n", tile_rows * vectors) }} tile[n] = 0.0f;
            add_steps(tile, lefts, 1, {{ holes.packed }} + (point * {{ panels }} + panel) * {{ panel_size }}, {{ channels }}, ahead, pace);
            {{ each("n", tile_rows * vectors) }} sums[first + n / {{ vectors }}][point][n % {{ vectors }}] = tile[n];
        }
    }

    for (int number = 0; number < min(tiles * {{ tile_rows }}, {{ size(patches) }} - first_patch); ++number) {
        {{ locate_patch() }}
        {{ V }} square[4][4][{{ vectors }}];
        if (is_uneven[number]) sum_directly(pixels[number], {{ channels }}, {{ holes.packed }} + (36 * {{ panels }} + panel) * {{ panel_size }}, {{ panels * panel_size }}, square[0][0]);
        else transform_sums(sums[number][0], square[0][0]);
        #pragma nounroll
        for (int y = top; y < min(top + 4, {{ size(height) }}); ++y) {
            #pragma nounroll
            for (int x = left; x < min(left + 4, {{ size(breadth) }}); ++x) {
                const {{ index }} row = (image * {{ size(height) }} + y) * {{ size(breadth) }} + x;
                const {{ V }}* const results = square[y - top][x - left];
                {% include "cpu/finish_row.cl" %}
            }
        }
    }
}
