// The units of the packed layout (layouts/records.py). A record is one strip by one block, and a
// step is the K of one MMA.
#pragma once

constexpr int kStripChannels = 16, kBlockK = 128, kStepBytes = 32;
constexpr int kStepK = 8 * kStepBytes / kInputBits, kBlockSteps = kBlockK / kStepK;
