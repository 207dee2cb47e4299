"""Result records and their renderings."""
