"""K-Means centroids of each session, and the nearest-centroid search that routes images to sessions."""
