// The whole public API of Towline.
#pragma once

#include "towline/error.h"
#include "towline/node.h"
#include "towline/op.h"
#include "towline/options.h"
#include "towline/raw.h"
#include "towline/stats.h"
#include "towline/streams.h"
#include "towline/tensor.h"
#include "towline/trace.h"
#include "towline/watch.h"
