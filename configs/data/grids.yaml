# The 288 solved 4x4 Sudoku grids, 16 digits each. Training and validation both hold all of them.
kind: grids
