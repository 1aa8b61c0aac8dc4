"""What every back end shares: views, formats, work maps and the epilogue lowering."""
