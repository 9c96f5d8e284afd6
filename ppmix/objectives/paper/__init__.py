"""The forms of Shi, Tu and Xu (2011) that only their comparison uses."""
