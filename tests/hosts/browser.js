// node browser.js CHROMIUM URL PROMPT SCREENSHOT FILE...: use the page as a person would, and report what it showed.
import { chromium } from "playwright-core";

const [executablePath, url, prompt, screenshot, ...files] = process.argv.slice(2);
const quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"];
const browser = await chromium.launch({ executablePath, args: quiet });
try {
  const page = await browser.newPage({ viewport: { width: 800, height: 620 } });
  page.on("pageerror", (error) => console.error(error));
  await page.goto(url);
  await page.evaluate(() => {
    window.seen = { progress: false, updates: 0 };
    const [bar, answer] = ["progress", "answer"].map((id) => document.getElementById(id));
    new MutationObserver(() => (seen.progress ||= !bar.hidden)).observe(bar, { attributes: true });
    new MutationObserver(() => seen.updates++).observe(answer, { childList: true });
  });
  const status = page.locator("#status");
  const reached = (pattern) => status.filter({ hasText: pattern }).waitFor({ timeout: 240_000 });
  await page.setInputFiles("#files", files);
  await reached(/^(Ready|Error)/);
  if (await page.isEnabled("#generate")) {
    await page.fill("#prompt", prompt);
    await page.click("#generate");
    await reached(/^(Done|Error)/);
  }
  await page.screenshot({ path: screenshot });
  const shown = await page.$eval("#answer", (p) => ({ text: p.textContent, ids: JSON.parse(p.dataset.ids ?? "[]"), ...seen }));
  console.log(JSON.stringify({ status: await status.textContent(), ...shown }));
} finally {
  await browser.close();
}
