"""The parts that decide: the router, the bank of experts, the check for harm, and CFA."""
