#include "entry.h"
#include "text_parsers.h"

const towline::fuzz::Parsers& towline::fuzz::parsers() { return text_parsers(); }
