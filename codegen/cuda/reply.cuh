// Tells every rank that this one's layer has read its records and written its results.
#pragma once
#include "exchange.cuh"

DEVICE void reply(const Exchange& call) {
  if (call.proceeds_from(DISPATCHED)) call.advance();
}
