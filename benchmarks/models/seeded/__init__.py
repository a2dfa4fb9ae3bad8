"""The wide set: small networks of many families, with seeded weights, so that nothing is downloaded."""
