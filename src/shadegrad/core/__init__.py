"""Types, layouts, limits and the planner. Pure: nothing here knows a device."""
