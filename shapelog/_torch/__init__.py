"""torch's private APIs and the wording of its errors, so that a new release breaks only this."""
