// A work-item multiplies a strip of rows by a band of {{ band_panels }} panels of packed weights. It keeps {{ tile_rows }} x {{ vectors }} vectors of sums in
// registers, and takes the depth in blocks whose weights stay in the cache from one tile to the next.
{% from "cpu/tiles.cl" import declare_sums, each_sum, multiply %}
{% set V = holes.sum_type ~ width %}
{% set format = holes.product.format %}
{% set word = "uint" if per_word > 1 else "float" %}
{% set I = range(tile_rows) %}
const {{ index }} item = get_group_id(0);
{% if bands_first %}
const {{ index }} band = item % {{ size(bands) }}, strip = item / {{ size(bands) }} % {{ size(strips) }};
{% else %}
const {{ index }} strip = item % {{ size(strips) }}, band = item / {{ size(strips) }} % {{ size(bands) }};
{% endif %}
const {{ index }} batch = item / {{ size(strips * bands) }};
const {{ index }} least = {{ size(tiles // strips) }}, longer = {{ size(tiles % strips) }};
const {{ index }} first_tile = strip * least + min(strip, longer);
const int tiles = least + (strip < longer);
const {{ index }} first_panel = band * {{ band_panels }};
const int panels = {{ band_panels if whole_bands else "min((%s)%d, %s - first_panel)" % (index, band_panels, size(panels)) }};
{% if format.bits %}
{% set piece = [holes.product.factors.size, 32] | min %}
__global const uint* codes = {{ holes.packed }} + first_panel * {{ holes.depth // format.codes_a_word * width * vectors }};
{{ V }} widened[{{ ([block_chunks, chunks] | min) * chunk }}][{{ vectors }}];
{% else %}
__global const {{ stored }}* const band_start = (__global const {{ stored }}*){{ holes.packed }} + (batch * {{ size(panels) }} + first_panel) * {{ size(holes.depth // per_word * width * vectors) }};
{% endif %}
{{ V }} sums[{{ strip_tiles if blocks != 1 else 1 }}][{{ tile_rows }}][{{ vectors }}];
{% if fetches_weights %}
// The tiles fetch the next block's weights between them, slowly enough for memory to keep up.
const int pace = min(({{ unroll * step_bytes }} + tiles - 1) / tiles, 64);
{% endif %}

for (int block = 0; block < {{ size(blocks) }}; ++block) {
    const int first_chunk = block * {{ block_chunks }};
    const int end_chunk = min(first_chunk + {{ block_chunks }}, {{ size(chunks) }});
    const bool last = block == {{ size(blocks - 1) }};
    {% if format.bits %}
    // The block's weights are widened into the cache, once for all the tiles.
    for (int line = 0; line < (end_chunk - first_chunk) * {{ chunk }}; line += {{ piece }}, codes += {{ piece // format.codes_a_word * width * vectors }}) {
        #pragma nounroll
        for (int j = 0; j < {{ vectors }}; ++j) {
            {{ V }} scale, zero;
            {{ holes.factors("(first_chunk * %d + line) / %d" % (chunk, holes.product.factors.size), "first_panel * %d + j" % vectors, width, "scale", "zero") }}
            zero += {{ 2 ** format.bits }}.0f;
            #pragma nounroll
            for (int n = 0; n < {{ piece // format.codes_a_word }}; ++n) {
                const uint{{ width }} words = vload{{ width }}(n * {{ vectors }} + j, codes);
                {% for shift in codes.shifts(format) %}
                widened[line + n * {{ format.codes_a_word }} + {{ loop.index0 }}][j] = ({{ codes.raised("words", shift, format, width) }} - zero) * scale;
                {% endfor %}
            }
        }
    }
    {% endif %}
    for (int tile = 0; tile < tiles; ++tile) {
        const {{ index }} first_row = (first_tile + tile) * {{ tile_rows }};
        const int rows = {{ tile_rows if whole_tiles else "min((%s)%d, %s - first_row)" % (index, tile_rows, size(holes.rows)) }};
        const int kept = {{ "tile" if blocks != 1 else 0 }};
        {% for i in I %}
        {{ index }} offset{{ i }}{% for bound in range(holes.bounds) %}, row{{ i }}_bound{{ bound }}{% endfor %};
        {
            const {{ index }} row = {{ "first_row + %d" % i if whole_tiles else "min(first_row + %d, (%s)%s)" % (i, index, size(holes.rows - 1)) }};
            {{ holes.locate_row("row", "offset%d" % i, "row%d_bound{}" % i) }}
        }
        {% endfor %}
        {% if format.bits %}
        const float* weights = (const float*)widened;
        {% else %}
        __global const {{ stored }}* weights = band_start + ({{ index }})first_chunk * {{ size(chunk * width * vectors) }};
        {% endif %}
        {% if fetches_weights %}
        const size_t steps = (end_chunk - first_chunk) * {{ size(chunk) }} * panels;
        __global const char* ahead = (__global const char*)(weights + steps * {{ width * vectors }}) + steps / {{ unroll }} * pace * tile;
        {% endif %}
        #pragma nounroll
        for ({{ index }} panel = first_panel; panel < first_panel + panels; ++panel) {
            {% if fetch_row %}
            // What the epilogue reads and writes arrives while the sums are made.
            if (last) for ({{ index }} row = first_row; row < first_row + {{ tile_rows }}; ++row) {
                {{ fetch_row }}
            }
            {% endif %}
            {{ declare_sums(V, "0", tile_rows, vectors) }}
            #pragma nounroll
            for (int chunk = first_chunk; chunk < end_chunk; ++chunk) {
                {{ index }} shift{% for bound in range(holes.bounds) %}, tap_bound{{ bound }}{% endfor %};
                {{ holes.locate_depth("chunk", chunk * per_word, "shift", "tap_bound{}") }}
                {% if holes.bounds %}
                {% for i in I %}
                const bool inside{{ i }} = {{ holes.inside("row%d_bound{}" % i, "tap_bound{}") }};
                {% endfor %}
                {% if skips_padding %}
                if (!(inside{{ I | join(" | inside") }})) {
                    weights += {{ size(chunk * width * vectors) }};
                    continue;
                }
                {% endif %}
                {% endif %}
                {% for i in I %}
                __global const {{ word }}* left{{ i }} = {{ "!inside%d ? (__global const %s*)%s : " % (i, word, zeros) if holes.bounds }}(__global const {{ word }}*)({{ holes.left }} + (offset{{ i }} + shift));
                {% endfor %}
                {% if row_step %}
                // The weights are few and stay in the cache, so it is the rows of a later tile that are fetched.
                __global const char* ahead = (__global const char*)(left0 + {{ 2 * tile_rows * row_step }});
                {% endif %}
                #pragma nounroll
                for (size_t step = 0; step < {{ size(chunk) }}; step += {{ unroll }}, weights += {{ unroll * width * vectors }}) {
                    {% if row_step %}
                    {% set pace = [4 * tile_rows * row_step // chunk, 64] | min * unroll %}
                    {% for line in range(0, pace, 64) %}
                    __builtin_prefetch(ahead + {{ line }}, 0, 2);
                    {% endfor %}
                    ahead += {{ pace }};
                    {% elif fetches_weights %}
                    __builtin_prefetch(ahead, 0, 2);
                    ahead += pace;
                    {% endif %}
                    {% for turn in range(unroll) %}
                    {% for part in step %}
                    {
                        {{ multiply(V, part.scalar.format("left{i}[(step + %d) * %s]" % (turn, size(stride))), part.vector.format("vload%s%d(%d + {j}, weights)" % ("_half" * (stored == "half"), width, turn * vectors)), tile_rows, vectors, part.S, part.add) }}
                    }
                    {% endfor %}
                    {% endfor %}
                }
            }
            {% if blocks != 1 %}
            // Each block is summed apart, which keeps a long sum's rounding errors small.
            if (block) {
                {{ each_sum("{sum} += sums[kept][{i}][{j}]", tile_rows, vectors) }}
            }
            {% endif %}
            {{ each_sum("sums[kept][{i}][{j}] = {sum}", tile_rows, vectors) }}
            if (!last) continue;

            {% if from_registers %}
            #pragma unroll
            for (int i = 0; i < {{ tile_rows }}; ++i) {
                if (i >= rows) continue;
            {% else %}
            #pragma nounroll
            for (int i = 0; i < rows; ++i) {
            {% endif %}
                const {{ index }} row = first_row + i;
                const {{ V }}* const results = sums[kept][i];
                {% include "cpu/finish_row.cl" %}
            }
        }
    }
}
