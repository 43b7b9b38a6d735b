"""DP-SGD whose noise the sites share under secure aggregation."""
