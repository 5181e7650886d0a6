// Lists what is wrong with the page as it is laid out now: overflow, weak contrast and lost values.
() => {
  const channels = (colour) => colour.match(/[\d.]+/g).map(Number);
  const luminance = (colour) => {
    const [red, green, blue] = channels(colour)
      .map((value) => value / 255)
      .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const backgroundOf = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return channels(colour)[3] === 0 ? backgroundOf(element.parentElement) : colour;
  };

  const flaws = [];
  const { scrollWidth, clientWidth } = document.documentElement;
  if (scrollWidth > clientWidth) flaws.push(`the page is ${scrollWidth} pixels wide`);
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const { data: text, parentElement: element } = texts.currentNode;
    if (!text.trim() || !element.checkVisibility() || element.closest(".unseen")) continue;
    const colours = [getComputedStyle(element).color, backgroundOf(element)];
    const [darker, lighter] = colours.map(luminance).sort((a, b) => a - b);
    if ((lighter + 0.05) / (darker + 0.05) < 4.5) flaws.push(`weak contrast: ${text}`);
    // A card may clip its text, and then the page is no wider than it should be.
    const range = new Range();
    range.selectNodeContents(texts.currentNode);
    const edge = (element.closest(".card") ?? document.body).getBoundingClientRect().right;
    if (range.getBoundingClientRect().right > edge) flaws.push(`too wide: ${text}`);
    if (/\b(undefined|null|NaN|Invalid Date)\b|\[object/.test(text)) flaws.push(`a lost value: ${text}`);
  }
  return flaws;
}
