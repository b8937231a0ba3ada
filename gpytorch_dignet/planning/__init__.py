"""How ``from_data`` lays out its nets: small pilot GPs try candidates, and useful ones multiply."""
