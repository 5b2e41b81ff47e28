"""Each chart is laid out once, as marks. Thin painters draw those as text, as SVG and with matplotlib."""
