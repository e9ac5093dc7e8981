{# The start of `product.cl`, where it may leave out zeros. It sums in the same order, so the results are the same. #}
#ifndef ROUGH
{
    const {{ index }} first_row = first_tile * {{ tile_rows }};
    const int rows = min(({{ index }})tiles * {{ tile_rows }}, {{ size(holes.rows) }} - first_row);
    {{ V }} sums[{{ 1 if blocks == 1 else 2 }}][{{ strip_tiles * tile_rows }}][{{ item_panels }}][{{ vectors }}];
    __global const float* lefts[{{ strip_tiles * tile_rows }}];
    __global const {{ V }}* const weights = (__global const {{ V }}*){{ holes.packed }} + (batch * {{ panels }} + band * {{ item_panels }}) * {{ holes.depth * vectors }};
    #pragma nounroll
    for (int chunk = 0; chunk < {{ chunks }}; ++chunk) {
        {{ index }} shift{% for bound in range(holes.bounds) %}, tap_bound{{ bound }}{% endfor %};
        {{ holes.locate_depth("chunk", chunk, "shift", "tap_bound{}") }}
        #pragma nounroll
        for (int i = 0; i < rows; ++i) {
            const {{ index }} row = first_row + i;
            {{ index }} offset{% for bound in range(holes.bounds) %}, row_bound{{ bound }}{% endfor %};
            {{ holes.locate_row("row", "offset", "row_bound{}") }}
            lefts[i] = {{ "!(%s) ? %s : " % (holes.inside("row_bound{}", "tap_bound{}"), zeros) if holes.bounds }}{{ holes.left }} + (offset + shift);
        }
        if (!chunk && !has_many_zeros(lefts, rows, {{ chunk }})) goto dense;
        const bool joins = chunk >= {{ block_chunks }} && ((chunk + 1) % {{ block_chunks }} == 0 || chunk == {{ chunks - 1 }});
        add_nonzeros(sums[{{ 0 if blocks == 1 else "chunk >= %d" % block_chunks }}][0][0], chunk % {{ block_chunks }} == 0, joins ? sums[0][0][0] : 0, lefts, rows, weights + ({{ index }})chunk * {{ chunk * vectors }}, {{ holes.depth * vectors }}, {{ chunk }});
    }
    #pragma nounroll
    for (int i = 0; i < rows; ++i) {
        #pragma nounroll
        for ({{ index }} panel = band * {{ item_panels }}; panel < (band + 1) * {{ item_panels }}; ++panel) {
            {% if fetch_row %}
            {
                const {{ index }} row = first_row + min(i + 6, rows - 1);
                {{ fetch_row }}
            }
            {% endif %}
            const {{ index }} row = first_row + i;
            const {{ V }}* const results = sums[0][i][panel - band * {{ item_panels }}];
            {% include "cpu/finish_row.cl" %}
        }
    }
    goto done;
}
dense:;
#endif
