"""The AlphaFold2 monomer network. Algorithm and section numbers are those of the paper's supplement.

Shapes: N_res residues, N_seq MSA rows, N_templ templates; c_m, c_z and c_s channels of the MSA, pair and
single representations. There is no batch axis. In the trunk a leading `n_` marks this rank's shard.
Layers and parameters carry DeepMind's names.
"""
