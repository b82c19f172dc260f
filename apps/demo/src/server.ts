import { serveDemo } from './serve-demo.js';

await serveDemo();
