#include "entry.h"
#include "wire_parsers.h"

const towline::fuzz::Parsers& towline::fuzz::parsers() { return wire_parsers(); }
