// A work-item transforms up to {{ strip_tiles * tile_rows }} patches of 6x6 pixels. For each of its panels it then does one small product for
// each of the 36 points, and turns the sums into 4x4 results. Nothing in between leaves the core's cache.
{% from "cpu/tiles.cl" import declare_sums, each_sum, multiply %}
{% set V = "float" ~ width %}
{% set C = "float" ~ channel_width %}
{% set channels = holes.channels %}
{% set panel_size = channels * width * vectors %}
{% set turn_bytes = 4 * unroll * width * vectors %}
{% macro transform(T, combinations, lines, source, target, energy="") %}
#pragma nounroll
for (int line = 0; line < {{ lines }}; ++line) {
    {% for i in range(6) %}
    const {{ T }} term{{ i }} = {{ source.format(i=i) }};
    {% endfor %}
    {% if energy %}
    {{ energy }} += {% for i in range(6) %}term{{ i }} * term{{ i }}{{ ";" if loop.last else " + " }}{% endfor %}

    {% endif %}
    {% for combination in combinations %}
    {{ target.format(i=loop.index0) }} = {{ combination }};
    {% endfor %}
}
{% endmacro %}
{% macro across_lanes(vector) %}({% for lane in range(channel_width) %}{{ vector }}.s{{ "%x" % lane }}{{ " + " if not loop.last }}{% endfor %}){% endmacro %}
{% macro find_pixels() %}
__global const float* pixels[6][6];
#pragma nounroll
for (int y = top; y < top + 6; ++y) {
    #pragma nounroll
    for (int x = left; x < left + 6; ++x) {
        __global const float* pixel;
        {{ point_at_pixel }}
        pixels[y - top][x - left] = pixel;
    }
}
{% endmacro %}
{% macro locate_patch() %}
const int patch = min(first_patch + number, {{ size(patches - 1) }});
const {{ index }} image = patch / {{ size(down * across) }};
const int top = patch / {{ size(across) }} % {{ size(down) }} * 4, left = patch % {{ size(across) }} * 4;
{% endmacro %}
const int part = get_group_id(0) % {{ parts }}, strip = get_group_id(0) / {{ parts }};
const int least = {{ size(tiles // strips) }}, longer = {{ size(tiles % strips) }};
const int tiles = least + (strip < longer), first_patch = (strip * least + min(strip, longer)) * {{ tile_rows }};
{% if device.has_prefetch %}
const int pace = ({{ turn_bytes }} + tiles - 1) / tiles;
{% endif %}
// The spare vectors keep the points out of each other's cache sets.
{{ C }} points[{{ strip_tiles * tile_rows }}][36][{{ channels // channel_width + 1 }}];
{{ V }} sums[{{ strip_tiles * tile_rows }}][36 + 1][{{ vectors }}];
bool is_uneven[{{ strip_tiles * tile_rows }}];

for (int number = 0; number < tiles * {{ tile_rows }}; ++number) {
    {{ locate_patch() }}
    {{ find_pixels() }}
    {{ C }} energies = 0.0f, middle[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    #pragma nounroll
    for (int vector = 0; vector < {{ channels // channel_width }}; ++vector) {
        {{ C }} halfway[6][6];
        {{ transform(C, of_patch, 6, "vload%d(vector, pixels[{i}][line])" % channel_width, "halfway[{i}][line]", "energies") }}
        {{ transform(C, of_patch, 6, "halfway[line][{i}]", "points[number][line * 6 + {i}][vector]") }}
        {% for i in range(4) %}
        const {{ C }} middle{{ i }} = vload{{ channel_width }}(vector, pixels[{{ 2 + i // 2 }}][{{ 2 + i % 2 }}]);
        middle[{{ i }}] += middle{{ i }} * middle{{ i }};
        {% endfor %}
    }
    // Each result must read a fair share of the patch's energy. Each reads one of the four middle pixels.
    const float energy = {{ across_lanes("energies") }}, fair = energy * 0x1p-16f;
    is_uneven[number] = !(energy < INFINITY);
    #pragma nounroll
    for (int quarter = 0; quarter < 4; ++quarter) {
        if (is_uneven[number] || any(middle[quarter] >= fair)) continue;
        for (int y = quarter / 2 * 2; y < min(quarter / 2 * 2 + 2, {{ size(height) }} - top); ++y) {
            for (int x = quarter % 2 * 2; x < min(quarter % 2 * 2 + 2, {{ size(breadth) }} - left); ++x) {
                {{ C }} read = 0.0f;
                #pragma nounroll
                for (int part = 0; part < {{ 9 * channels // channel_width }}; ++part) {
                    const {{ C }} term = vload{{ channel_width }}(part / 9, pixels[y + part % 9 / 3][x + part % 3]);
                    read += term * term;
                }
                is_uneven[number] |= {{ across_lanes("read") }} < fair;
            }
        }
    }
}

for (int panel = part * {{ panels // parts }}; panel < (part + 1) * {{ panels // parts }}; ++panel) {
    for (int point = 0; point < 36; ++point) {
        {% if device.has_prefetch %}
        // The tiles fetch the next point's weights between them.
        __global const char* ahead = (__global const char*)({{ holes.packed }} + (point < 35 ? (point + 1) * {{ panels }} + panel : panel + 1) * {{ panel_size }});
        {% endif %}
        for (int first = 0; first < tiles * {{ tile_rows }}; first += {{ tile_rows }}) {
            __global const float* weights = {{ holes.packed }} + (point * {{ panels }} + panel) * {{ panel_size }};
            const float* const values = (const float*)points[first][point];
            {{ declare_sums(V, "0.0f", tile_rows, vectors) }}
            #pragma nounroll
            for (size_t step = 0; step < {{ channels }}; step += {{ unroll }}, weights += {{ unroll * width * vectors }}) {
                {% if device.has_prefetch %}
                {% for line in range(0, -(-turn_bytes // strip_tiles), 64) %}
                __builtin_prefetch(ahead + {{ line }}, 0, 2);
                {% endfor %}
                ahead += pace;
                {% endif %}
                {% for turn in range(unroll) %}
                {
                    {{ multiply(V, "values[{i} * %d + step + %d]" % (36 * (channels + channel_width), turn), "vload%d(%d + {j}, weights)" % (width, turn * vectors), tile_rows, vectors) }}
                }
                {% endfor %}
            }
            {{ each_sum("sums[first + {i}][point][{j}] = {sum}", tile_rows, vectors) }}
        }
    }

    for (int number = 0; number < min(tiles * {{ tile_rows }}, {{ size(patches) }} - first_patch); ++number) {
        {{ locate_patch() }}
        {{ V }} halfway[4][6], square[4][4][{{ vectors }}];
        #pragma nounroll
        for (int vector = 0; vector < {{ vectors }}; ++vector) {
            {{ transform(V, of_sums, 6, "sums[number][{i} * 6 + line][vector]", "halfway[{i}][line]") }}
            {{ transform(V, of_sums, 4, "halfway[line][{i}]", "square[line][{i}][vector]") }}
        }
        if (is_uneven[number]) {
            {{ find_pixels() }}
            #pragma nounroll
            for (int y = 0; y < 4; ++y) {
                {{ declare_sums(V, "0.0f", 4, vectors) }}
                #pragma nounroll
                for (int tap = 0; tap < 9; ++tap) {
                    __global const float* weights = {{ holes.packed }} + ((36 + tap) * {{ panels }} + panel) * {{ panel_size }};
                    #pragma nounroll
                    for (size_t step = 0; step < {{ channels }}; ++step, weights += {{ width * vectors }}) {
                        {{ multiply(V, "pixels[y + tap / 3][{i} + tap % 3][step]", "vload%d({j}, weights)" % width, 4, vectors) }}
                    }
                }
                {{ each_sum("square[y][{i}][{j}] = {sum}", 4, vectors) }}
            }
        }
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
