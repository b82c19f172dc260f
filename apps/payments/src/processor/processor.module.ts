import { Module } from '@nestjs/common';
import { SimulatedProcessor } from './simulated-processor.js';

@Module({ providers: [SimulatedProcessor], exports: [SimulatedProcessor] })
export class ProcessorModule {}
