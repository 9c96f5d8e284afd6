"""Components joined into clusters of any shape. docs/clusters.md explains the rule."""

from ppmix._clusters.clusters import Clusters, find_clusters, is_quick

__all__ = ["Clusters", "find_clusters", "is_quick"]
