// A work-group draws one chat's token, or gives -1 if its scores are not finite. A draw outside top-p's share
// is made again among the likelier tokens, which leaves each of that share's its due, and needs no sorting.
{% set eights = (count + 7) // 8 %}
{% set wait = "barrier(CLK_LOCAL_MEM_FENCE);" * (lanes > 1) %}
{% macro weigh() %}
float8 eight = -INFINITY;
if (n < {{ size(count // 8) }}) eight = vload8(n, row);
{% if count % 8 != 0 %}
else eight = (float8)({% for part in range(8) %}{{ part }} < {{ size(count % 8) }} ? row[8 * n + {{ part }}] : -INFINITY{{ ");" if loop.last else ", " }}{% endfor %}

{% endif %}
const float8 weights = eight > floor ? {{ helper("exp", "float", 8) }}((eight - best) / temperature) : (float8)(0.0f);
{% endmacro %}
{{ local("float", "shares", lanes, 4 * lanes) }}
{{ local("int", "picks", lanes, 4 * lanes) }}
const int chat = get_group_id(0), lane = get_local_id(0);
__global const float* const row = {{ scores }} + ({{ index }})chat * {{ size(count) }};
__global const int* const settings = {{ chats }} + chat * {{ columns | length }};
const float temperature = as_float(settings[{{ columns.TEMPERATURE.value }}]), top_p = as_float(settings[{{ columns.TOP_P.value }}]);

float best = -INFINITY;
int likeliest = 0;
{% if lanes == 1 %}
// Few eights hold a new best, so most are passed over whole.
for (int first = 0; first < {{ size(count) }}; first += 8)
if (first + 8 > {{ size(count) }} || !all(vload8(0, row + first) <= best))
for (int token = first; token < min(first + 8, (int){{ size(count) }}); ++token) {
{% else %}
#pragma unroll {{ 8 if device.registers else 32 }}
for (int token = lane; token < {{ size(count) }}; token += {{ lanes }}) {
{% endif %}
    const float score = row[token];
    if (score > best || score != score) best = score, likeliest = token;
}
{% if lanes > 1 %}
shares[lane] = best, picks[lane] = likeliest;
{{ wait }}
{% for apart in range(lanes.bit_length() - 2, -1, -1) %}
if (lane < {{ 2 ** apart }}) {
    const float other = shares[lane + {{ 2 ** apart }}];
    const int token = picks[lane + {{ 2 ** apart }}];
    if (other > best || other != other || (other == best && token < likeliest)) shares[lane] = best = other, picks[lane] = likeliest = token;
}
{{ wait }}
{% endfor %}
best = shares[0], likeliest = picks[0];
{% endif %}

int token = isfinite(best) ? likeliest : -1, drawn = token;
float floor = -INFINITY, total = 0.0f;
for (int round = 0, rounds = token >= 0 && temperature > 0.0f ? 64 : 0; round < rounds; ++round) {
    float8 sums = 0.0f;
    for (int n = lane; n < {{ size(eights) }}; n += {{ lanes }}) {
        {{ weigh() }}
        sums += weights;
    }
    {{ wait }}
    shares[lane] = dot(sums.lo + sums.hi, (float4)(1.0f));
    {{ wait }}
    float likelier = 0.0f;
    for (int other = 0; other < {{ lanes }}; ++other) likelier += shares[other];
    total = fmax(total, likelier);
    const bool is_kept = round && (likelier < top_p * total || likelier == 0.0f);

    uint dice = settings[{{ columns.DICE.value }}] + round * 0x632be5abu;
    dice = (dice ^ dice >> 16) * 0x7feb352du, dice = (dice ^ dice >> 15) * 0x846ca68bu;
    float left = ((dice ^ dice >> 16) >> 8) * 0x1p-24f * likelier, own = 0.0f;
    int owner = 0;
    for (int other = 0; other < {{ lanes }}; left -= shares[other++]) if (left >= 0.0f && shares[other] > 0.0f) owner = other, own = left;
    for (int n = lane; lane == owner && !is_kept && n < {{ size(eights) }} && own >= 0.0f; n += {{ lanes }}) {
        {{ weigh() }}
        const float sum = dot(weights.lo + weights.hi, (float4)(1.0f));
        if (own > sum && sum > 0.0f && n + {{ lanes }} < {{ size(eights) }}) {
            own -= sum;
            continue;
        }
        {% for part in range(8) %}
        if (own >= 0.0f && weights.s{{ part }} > 0.0f) drawn = 8 * n + {{ part }}, own -= weights.s{{ part }};
        {% endfor %}
    }
    if (lane == owner) picks[0] = drawn;
    {{ wait }}
    drawn = picks[0], floor = row[drawn];
    if (is_kept || top_p == 1.0f) token = drawn, rounds = 0;
}
if (lane == 0) {{ tokens }}[chat] = token;
