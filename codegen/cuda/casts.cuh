// What the generated casts are made of; see `codegen/src/cast`.
#pragma once
#include "cast_groups.cuh"
#include "cast_scaling.cuh"
#include "cast_table.cuh"
