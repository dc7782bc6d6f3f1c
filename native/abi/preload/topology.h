#pragma once

#include <stdbool.h>

struct topology_query;

// Fills the buffer of a UBAGG_GENL topology request. False if it asks for a node that is not there.
bool answer_topology_query(struct topology_query* query);
