"""Forward passes of the alternatives, behind the one small interface of `driver.Driver`."""
