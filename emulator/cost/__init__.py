"""What a step costs: physical prices for each op, and their fold into a cheap function."""
