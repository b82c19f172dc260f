import { format1Tests } from './suite/redis-1.js';
import { sealedTests } from './suite/redis-sealed.js';
import { vectorTests } from './suite/redis-vectors.js';

describe('fixed vectors', vectorTests);
describe('format 1', format1Tests);
describe('format 2, sealed', sealedTests);
