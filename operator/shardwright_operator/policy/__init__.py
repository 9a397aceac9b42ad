"""From what is observed to what should be: health, links, suspects, the next plan and conditions. No I/O."""
