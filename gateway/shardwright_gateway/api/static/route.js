// Laying out stops and the links between them: in one row if they fit, else winding to and fro.

import { set } from "./dom.js";

// The least widths, in rem.
const [END, SHARD, LINK] = [5.5, 12.5, 5];

// The children are a gateway, a link, a shard, a link and so on, with a gateway last.
export function layOut(route) {
  const rem = parseFloat(getComputedStyle(document.documentElement).fontSize);
  const [width, stops] = [route.clientWidth / rem, (route.children.length + 1) / 2];
  const straight = 2 * END + (stops - 2) * SHARD + (stops - 1) * LINK <= width;
  const most = Math.max(Math.floor((width + LINK) / (SHARD + LINK)), 1);
  const columns = straight ? stops : Math.ceil(stops / Math.ceil(stops / most));
  const tracks = Array(columns).fill("minmax(0, 1fr)");
  if (straight) tracks[0] = tracks[columns - 1] = `${END}rem`;
  route.style.gridTemplateColumns = tracks.join(` ${LINK}rem `);

  const cell = (stop) => {
    const [row, along] = [Math.floor(stop / columns), stop % columns];
    return [2 * row + 1, 2 * (row % 2 ? columns - 1 - along : along) + 1];
  };
  [...route.children].forEach((child, index) => {
    const [from, to] = [cell(Math.floor(index / 2)), cell(Math.ceil(index / 2))];
    child.style.gridArea = `${(from[0] + to[0]) / 2} / ${(from[1] + to[1]) / 2}`;
    if (index % 2) set(child, { "data-way": from[0] < to[0] ? "down" : from[1] < to[1] ? "right" : "left" });
  });
}
