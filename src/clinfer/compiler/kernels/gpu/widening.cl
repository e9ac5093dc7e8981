// Makes floats again of an input that crossed the bus as halves. A work-item takes four.
__kernel void widen(__global const half* restrict halves, __global float* restrict floats, int count) {
    const int four = get_global_id(0);
    if (four < count / 4) ((__global float4*)floats)[four] = vloada_half4(four, halves);
    else if (four == count / 4) for (int at = four * 4; at < count; ++at) floats[at] = vload_half(at, halves);
}
