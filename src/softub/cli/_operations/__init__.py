"""`softub top` and `metrics`, and what they share with the doctor."""
