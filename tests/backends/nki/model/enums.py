"""The enums of ``nki.isa``."""

import enum

Engine = enum.Enum("engine", "unknown tensor vector scalar gpsimd dma sync")
Command = enum.Enum("reduce_cmd", "idle reset reduce reset_reduce load_reduce")
OobMode = enum.Enum("oob_mode", "error skip")
DgeMode = enum.Enum("dge_mode", "unknown none swdge hwdge")
PerfMode = enum.Enum("matmul_perf_mode", "none double_row")
Version = enum.Enum("nc_version", {"gen2": 2, "gen3": 3, "gen4": 4})
