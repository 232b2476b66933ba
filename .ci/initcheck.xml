<?xml version="1.0" encoding="utf-8"?>
<!-- Skipping this kernel would also hide its stores, which the second GEMM loads. -->
<ComputeSanitizerOutput>
  <record>
    <kind>Initcheck</kind>
    <what><text>Uninitialized __global__ memory read of size 16 bytes</text></what>
    <where><func>nibble_fp8_intermediate</func></where>
  </record>
</ComputeSanitizerOutput>
