"""Each page's values, which fill its template and form its JSON response."""
