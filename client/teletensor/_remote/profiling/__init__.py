"""`tt.profile` and its reports."""
